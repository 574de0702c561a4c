# GPT-2 small's size in the default architecture, which runs in Ollama. Not yet run at full size.
data:
  source: fineweb
  tokens: 2.5B
  val_tokens: 10M
tokenizer:
  source: gpt2
model:
  arch: lfm2
  layers: 12
  heads: 6
  width: 768
  context: 1024
train:
  tokens: 2.5B
  batch_tokens: 524288
  lr: 0.02
  decay: 0.4
  final_lr: 0.0
eval:
  tasks: [hellaswag, lambada]
sample:
  prompts:
  - The meaning of life is
  - In a surprising discovery, scientists
export:
  formats: [hf, gguf]
