# Adapts GPT-2 in a few minutes on a CPU. Point data.source at your own text.
data:
  source: demo
  tokens: 300K
  val_tokens: 10K
tokenizer:
  source: init
model:
  arch: gpt2
  init: hf:openai-community/gpt2
  lora_rank: 16
  layers: 12
  heads: 12
  width: 768
  context: 256
train:
  tokens: 40K
  batch_tokens: 1024
  optimizer: adamw
