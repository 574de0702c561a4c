# A 1.5M-parameter model on 12 MB of speeches: a minute or two on a laptop, and no download.
data:
  source: demo
model:
  arch: lfm2
  layers: 2
train:
  tokens: 640K
