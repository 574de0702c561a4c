# GPT-2 small, by the classic recipe: AdamW, a short warm-up and a cosine, on 10B tokens of FineWeb.
data:
  source: fineweb
  tokens: 10B
  val_tokens: 10M
tokenizer:
  source: gpt2
model:
  arch: gpt2
  layers: 12
  heads: 12
  width: 768
  context: 1024
train:
  tokens: 10B
  batch_tokens: 524288
  optimizer: adamw
  lr: 0.0006
  schedule: cosine
  warmup: 0.037
  decay: 1.0
  final_lr: 0.0
  sampled_softmax: none
eval:
  tasks: [hellaswag, lambada]
sample:
  prompts:
  - The meaning of life is
  - In a surprising discovery, scientists
