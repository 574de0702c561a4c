# A 1.8M-parameter model on 12 MB of speeches: a few minutes on a laptop, and no download.
data:
  source: demo
  val_tokens: 100K
train:
  tokens: 1M
