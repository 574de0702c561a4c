# Tunes SmolLM2-135M to chat, with no more pretraining. Point chat.source at your own conversations.
data:
  source: demo  # only to measure the loss on plain text, before and after
  tokens: 10K
  val_tokens: 4K
tokenizer:
  source: init
model:
  arch: llama
  init: hf:HuggingFaceTB/SmolLM2-135M
  layers: 30
  heads: 9
  kv_heads: 3
  width: 576
  context: 1024
train:
  tokens: 0
chat:
  source: hf:HuggingFaceTB/smol-smoltalk
  limit: 20K
export:
  formats: [hf, gguf]
  quantize: q8_0
