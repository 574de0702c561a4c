# A 1.9M-parameter model on 12 MB of speeches: a few minutes on a laptop, and no download.
data:
  source: demo
  val_tokens: auto
  sampling: spread
  dedup: exact
tokenizer:
  train_pattern: deepseek_v3
  chat_tokens: true
model:
  arch: lfm2
train:
  tokens: 1M
  spikes: recheck
  max_epochs: 4
  shift_windows: true
  keep: best
sample:
  prompts: auto
