#!/usr/bin/env bash
# Measures the figures of docs/performance.md on Linux, from the repository's root:
#   benchmarks/measure.sh DATA RESULTS NAME...
# Each NAME is a case below, and is written to RESULTS/NAME.json. DATA is the folder of reference data
# that CONTRIBUTING.md describes. The models are written to build/, and take up to 130 GB.
#
# Each script's docstring has its method. `klein` is `flux2-te bench`, in which the encoders take turns
# in a changing order, so that a card that heats up slows them all alike. The card is idle for 0.1 s
# before each single prompt. A job includes any capture of CUDA graphs. The bare matmuls are bf16 cuBLAS,
# and "compiled" is transformers' first 27 layers under torch.compile, each replayed as one CUDA graph.
# A public kernel is timed as a caller runs it: 50 calls and then one wait, with no CUDA graph.
set -euo pipefail
tokenizer=$1/qwen3-tokenizer prompts=$1/prompts/dpg-bench.jsonl parti=$1/prompts/PartiPrompts.tsv
results=$2 model=build/klein-4b int8=build/int8.safetensors whole_int8=build/whole/int8.safetensors
shift 2
mkdir -p build "$results"

script() { python -m "benchmarks.$1" "${@:2}"; }
save_from() { script "$@" >"build/$name.json" && mv "build/$name.json" "$results"; }
save() { save_from "$name" "$@"; }
bench() { python -m flux2_te bench --file "$prompts" --json "$results/$name.json" --overwrite "$@"; }
compiling() { TRITON_CACHE_DIR=$(mktemp -d -p "$PWD/build") "$@"; } # as on a machine's first run
need_model() {
  local shape=${1:-klein-4b}
  [ -e "build/$shape/model.safetensors" ] || script random_model "$shape" "$tokenizer" "build/$shape"
}
need_quantized() {
  for file in "$@"; do
    [ -e "$file" ] || script quantized_model klein-4b "$(basename "${file%.*}")" "$tokenizer" "$file"
  done
}
need_whole() {
  mkdir -p build/whole
  for file in "$@"; do
    [ -e "$file" ] || script quantized_model klein-4b "$(basename "${file%.*}")" "$tokenizer" "$file" whole
  done
}
need_for_comfyui() { # 8b-int8, 32b-nvfp4, 4b-bf16, klein-9b-image and the like
  for stem in "$@"; do
    local file=build/$stem.safetensors
    [[ ! -e $file && $stem != *@* ]] || continue
    case $stem in
      *-image) script random_image_model "${stem%-image}" "$file" & ;;
      4b-*) script quantized_model klein-4b "${stem#*-}" "$tokenizer" "$file" whole & ;;
      *) script quantized_model "qwen3-vl-${stem%-*}" "${stem#*-}" "$tokenizer" "$file" & ;;
    esac
  done
  wait
}
in_comfyui() { PYTORCH_CUDA_ALLOC_CONF=backend:cudaMallocAsync "$@"; } # as ComfyUI itself chooses

for name in "$@"; do
  case $name in
    klein) bench --tokenizer "$tokenizer" --peers --precision bf16,fp8,int8 --batch-size 16 ;;
    recipes) save "$tokenizer" "$prompts" ;;
    start) need_model && save $model ;;
    memory) save "$tokenizer" ;;
    streaming) save "$tokenizer" "$prompts" klein-4b=2GiB klein-9b=3GiB ;;
    from_files) need_model && save 1.5GiB $model "$prompts" ;;
    packed)
      files=(build/{fp8,int8,nvfp4,nvfp4_awq,w4a8}.safetensors build/Q4_K.gguf)
      need_quantized "${files[@]}" && save 768MiB "$tokenizer" "$prompts" "${files[@]}" $int8=int8
      ;;
    int8) save "$tokenizer" "$prompts" ;; # it needs torchao
    cpu) need_model && need_whole $whole_int8 && save $model $whole_int8 "$prompts" ;;
    cpu_tokens) # LLAMA_BENCH names llama.cpp's program.
      need_model && need_whole $whole_int8 build/whole/Q8_0.gguf
      save $model $whole_int8 "$LLAMA_BENCH" build/whole/Q8_0.gguf
      ;;
    comfyui_cpu) need_for_comfyui 4b-bf16 4b-fp8 && save "$COMFYUI" "$prompts" build ;;
    comfyui) # COMFYUI names its folder, and CASES may choose among the files.
      read -ra cases <<<"${CASES:-8b-int8 8b-int8@12 8b-nvfp4_awq 8b-w4a8 4b-bf16}"
      need_for_comfyui "${cases[@]}" klein-{4b,9b}-image
      in_comfyui save "$COMFYUI" "$prompts" build "${cases[@]}"
      ;;
    comfyui_large_card)
      need_for_comfyui 4b-bf16 klein-4b-image
      in_comfyui save_from comfyui "$COMFYUI" "$prompts" build 4b-bf16@32
      ;;
    comfyui_images)
      need_for_comfyui 8b-int8 klein-9b-image && in_comfyui save "$COMFYUI" "$prompts" build
      ;;
    largest) need_for_comfyui 32b-nvfp4 klein-4b-image && in_comfyui save "$COMFYUI" build ;;
    krea) # KREA_WORKFLOW names ComfyUI's image_krea2_turbo_t2i.json.
      file=build/qwen3vl_4b_fp8_scaled.safetensors
      [ -e $file ] || script quantized_model qwen3-vl-4b fp8 "$tokenizer" $file
      need_for_comfyui klein-4b-image
      in_comfyui compiling save "$COMFYUI" "$KREA_WORKFLOW" build
      ;;
    fp16 | tokens | decoding) save "$tokenizer" "$prompts" ;;
    rewriting) save "$tokenizer" "$parti" "$prompts" ;;
    captures) save "$tokenizer" "$prompts" "$parti" ;;
    stand_in) need_model && compiling save $model "$prompts" ;;
    calls | fallback) need_model && save $model "$prompts" ;;
    ai_toolkit) need_model && save "$AI_TOOLKIT" $model "$prompts" build/training ;; # its folder
    ai_toolkit_page) need_model && save "$AI_TOOLKIT" $model "$prompts" build/page ;;
    ai_toolkit_edit) save "$AI_TOOLKIT" "$tokenizer" "$prompts" build/edit ;;
    dataset) need_model && save $model /dev/shm build "$prompts" "$parti" ;;
    serve) need_model && save $model "$prompts" ;;
    client) save --model tiny --layers 1 ;;
    scaling) save build ;;
    reading) # one layer, joined three times, makes files of klein-4b's size quickly
      need_model && seq 128 >build/numbers.txt
      python -m flux2_te encode --file build/numbers.txt -o build/reading/ --model $model --layers 1,1,1
      save build/reading
      ;;
    workers) save /dev/shm "$prompts" 600 --model tiny --layers 3 --device cpu ;;
    *) echo "no benchmark is called $name" >&2 && exit 1 ;;
  esac
done
