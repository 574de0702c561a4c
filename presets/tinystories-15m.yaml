# A 15M-parameter model that learns to write simple stories.
data:
  source: tinystories
  tokens: 300M
  val_tokens: 1M
tokenizer:
  vocab_size: 6144
model:
  arch: lfm2
  layers: 6
  heads: 6
  width: 384
  context: 512
train:
  tokens: 300M
  batch_tokens: 65536
sample:
  max_tokens: 200
  prompts:
  - Once upon a time
  - One day, a little dog
