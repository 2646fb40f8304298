// Adds flux2-te's settings to ComfyUI's page, and shows who encoded each prompt of the last job.
// `switch.py` reads the settings by these ids, and `reports.py` sends the event.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";

const MOST_LINES = 6;

function createPanel() {
  const panel = document.createElement("div");
  panel.id = "flux2-te-reports";
  panel.title = "Click to hide";
  panel.hidden = true;
  Object.assign(panel.style, {
    position: "fixed",
    bottom: "12px",
    left: "50%",
    transform: "translateX(-50%)",
    maxWidth: "50vw",
    padding: "6px 12px",
    borderRadius: "6px",
    zIndex: 2000,
    cursor: "pointer",
    font: "13px/1.5 sans-serif",
    color: "var(--input-text, #ddd)",
    background: "var(--comfy-input-bg, #222)",
    border: "1px solid var(--border-color, #555)",
  });
  panel.addEventListener("click", () => {
    panel.hidden = true;
  });
  document.body.append(panel);
  return panel;
}

function showReports() {
  const panel = createPanel();
  api.addEventListener("execution_start", () => {
    panel.replaceChildren();
    panel.hidden = true;
  });
  api.addEventListener("flux2-te.report", ({ detail }) => {
    const line = document.createElement("div");
    line.textContent = detail.text;
    if (detail.fell_back) {
      line.style.color = "#e0a030";
    }
    panel.append(line);
    if (panel.children.length > MOST_LINES) {
      panel.firstChild.remove();
    }
    panel.hidden = false;
  });
}

app.registerExtension({
  name: "flux2-te",
  // ComfyUI lists a group's settings from the last to the first.
  settings: [
    {
      id: "flux2-te.GpuMemory",
      category: ["flux2-te", "Load CLIP", "GPU memory"],
      name: "GPU memory between prompts",
      tooltip: "none, all, or at most a size such as 4GiB. ComfyUI cannot take this memory back.",
      type: "text",
      defaultValue: "none",
    },
    {
      id: "flux2-te.Precision",
      category: ["flux2-te", "Load CLIP", "Precision"],
      name: "Precision",
      tooltip: "auto is bf16 on a card that has it. int8 halves what is copied from a bf16 file.",
      type: "combo",
      options: ["auto", "bf16", "fp16", "fp32", "fp8", "int8"],
      defaultValue: "auto",
    },
    {
      id: "flux2-te.Enabled",
      category: ["flux2-te", "Load CLIP", "Enabled"],
      name: "Use flux2-te in Load CLIP",
      tooltip: "For Qwen3, Qwen3-VL, Qwen2.5-VL and Mistral. Other encoders stay as they are.",
      type: "boolean",
      defaultValue: false,
    },
  ],
  setup: showReports,
});
