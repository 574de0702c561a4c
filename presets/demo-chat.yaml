# From raw text to a chat in Ollama, with no download: a longer demo, tuned to speak on a topic.
data:
  source: demo
model:
  arch: lfm2
  layers: 4
train:
  tokens: 1M
chat:
  source: demo
export:
  formats: [hf, gguf]
