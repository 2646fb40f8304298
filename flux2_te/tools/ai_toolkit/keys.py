"""The keys of ai-toolkit's job file that we read, or that change no cached file.

They were checked against its source, at the commit that docs/tools.md names.
"""

MODEL = """
    arch name_or_path extras_name_or_path model_kwargs dtype te_dtype te_device vae_path vae_dtype
    vae_device latent_space_version assistant_lora_path inference_lora_path unconditional_lora_path
    accuracy_recovery_adapter quantize quantize_te qtype qtype_te quantize_kwargs low_vram
    auto_memory layer_offloading layer_offloading_transformer_percent
    layer_offloading_text_encoder_percent ignore_if_contains only_if_contains compile block_compile
    compile_mode compile_fullgraph compile_dynamic cache_size_limit
"""
MODEL_KWARGS = """
    text_encoder_path max_text_length edit checkpoint_filename vae_path mmdit_config kv_cache
    match_target_res control_image_max_pixels vlm_max_pixels
"""
DATASET = """
    folder_path dataset_path type caption_ext caption_type default_caption trigger_word is_reg
    caption_dropout_rate token_dropout_rate keep_tokens shuffle_tokens random_triggers
    random_triggers_max use_short_captions diff_output_preservation diff_output_preservation_class
    cache_text_embeddings batch_size num_repeats network_weight loss_multiplier prior_reg
    guidance_type extra_values resolution scale buckets bucket_tolerance random_scale random_crop
    square_crop flip_x flip_y augments augmentations shuffle_augmentations replay_transforms
    standardize_images fast_image_size alpha_mask mask_path mask_min_value invert_mask inpaint_path
    unconditional_path controls control_path control_path_1 control_path_2 control_path_3
    control_from_same_folder num_controls_from_same_folder control_transparent_color
    full_size_control_images clip_image_path clip_image_from_same_folder clip_image_augmentations
    clip_image_shuffle_augmentations cache_latents cache_latents_to_disk cache_tensors_to_disk
    cache_clip_vision_to_disk cache_latents_num_workers load_image_when_caching_latents num_workers
    prefetch_factor debug num_frames shrink_video_to_frames fps auto_frame_count
    trim_auto_frame_count_tail do_i2v do_audio audio_preserve_pitch audio_normalize
"""
# Of a process and its `train`, only the keys that are named after text are looked at.
PROCESS = "trigger_word"
TRAIN = """
    cache_text_embeddings unload_text_encoder text_encoder_lr negative_prompt max_negative_prompts
    unconditional_prompt prompt_dropout_prob prompt_saturation_chance blank_prompt_preservation
    blank_prompt_preservation_multiplier bypass_guidance_embedding embedding_lr
"""
