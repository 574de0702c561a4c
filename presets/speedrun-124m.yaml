# The fastest recipe. It aims at the GPT-2 speedrun's loss of 3.28. Not yet run at full size.
data:
  source: fineweb-gpt2
  tokens: 830M
  val_tokens: 10485760
  sampling: head
  dedup: none
tokenizer:
  source: gpt2
model:
  arch: speedrun3
  layers: 12
  heads: 6
  width: 768
  context: 2048
train:
  tokens: 830M
  batch_tokens: 524288
  lr: 0.03
  decay: 0.45
  final_lr: 0.1
eval:
  tasks: [hellaswag, lambada]
sample:
  prompts:
  - The meaning of life is
  - In a surprising discovery, scientists
