# A tiny model learns to add, with no download: first from examples, and then from rewards alone.
data:
  source: demo
  tokens: 200K
  val_tokens: 4K
tokenizer:
  vocab_size: 259  # a token for each byte, and so for each digit
model:
  arch: lfm2
  layers: 4
  heads: 4
  width: 96
  context: 128
train:
  tokens: 100K
chat:
  source: demo-sums
  epochs: 5
grpo:
  source: demo-sums
  held_out: 256
  steps: 500
  prompts: 32
  lr: 2e-4
  max_tokens: 6
sample:
  temperature: 0
