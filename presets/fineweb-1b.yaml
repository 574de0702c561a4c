# 1.1B parameters in the default architecture, on 20 tokens for each. It is meant for several GPUs:
# `lmkiln plan --for h100 --cards 8` shows the layout. It has never been trained, so its rates are
# those of fineweb-124m, and untuned.
data:
  source: fineweb
  subset: sample-100BT
  tokens: 22B
  val_tokens: 10M
tokenizer:
  source: gpt2
model:
  arch: lfm2
  layers: 18
  heads: 16
  width: 2048
  context: 2048
train:
  tokens: 22B
  batch_tokens: 1048576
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
