# From raw text to a chat in Ollama, with no download: a longer demo, tuned to speak on a topic.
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
chat:
  source: demo
sample:
  prompts: auto
export:
  formats: [hf, gguf]
