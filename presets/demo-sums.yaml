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
  epochs: 4
grpo:
  source: demo-sums
  held_out: 256
  steps: 300
  prompts: 16
  max_tokens: 6
sample:
  temperature: 0
