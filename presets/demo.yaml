# A 1.5M-parameter model on 12 MB of speeches: a minute or two on a laptop, and no download.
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
  layers: 2
train:
  tokens: 640K
  spikes: recheck
  max_epochs: 4
  shift_windows: true
  keep: best
sample:
  prompts: auto
