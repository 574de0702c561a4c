# Edit this file, or use `lmkiln set KEY=VALUE` and `lmkiln preset NAME`.
# Counts may be written 250M, 10B, 1e6 or 1_000_000.

# The recipe: what is computed. It gives the same result on every machine.
data:
  source: demo            # demo | fineweb | fineweb-edu | fineweb-gpt2 | tinystories | hf:ORG/NAME | a path
                          # | FILE.py:NAME
  mix: []                 # in place of source: a list of {name, source, weight, final_weight}, each
                          # with any of the keys from here to val_source
  tokens: all             # how much training text to prepare, of each source: all, or a count
  val_tokens: auto        # about this much is held out; auto is 100K, or a tenth of a small text
  sampling: spread        # where both come from: spread over the source | its head
  seed: 0                 # of that spread
  subset: auto            # of a hub data set; FineWeb has sample-10BT and sample-100BT
  split: train            # of an hf: data set; validation is taken from it too
  revision: main          # of a hub data set: a branch, tag or commit
  text_column: auto       # auto is text, content, body, document or story, in any case; a list, as
                          # [subject, body], joins several
  encoding: auto          # of text and chat files; auto detects each file's, and says what it took
  read_twice: false       # fetch each part of a hub parquet file twice, and compare
  quoted: auto            # whether a table's cells may be in double quotes; auto tries both for tabs
  val_source: none        # a path to validation text of your own, which is used whole
  dedup: exact            # none | exact | near; the last two also drop near copies of validation text
  decontaminate: false    # drop documents that share 13 words in a row with an item of eval.tasks
  filter: none            # FILE.py:NAME, which keeps, drops or rewrites each document
  replay: 0.0             # the share of general text in training and chat tuning, against forgetting
  replay_source: fineweb-edu  # where that text comes from; any value of source

tokenizer:
  source: train           # train | gpt2 | hf:ORG/NAME | init | a .tiktoken, .json or .model file
  vocab_size: 4096        # read only when the tokenizer is trained
  train_pattern: deepseek_v3  # how it then splits text: deepseek_v3, which suits any script | gpt2
  kind: bytes             # of a trained one: bytes | sentencepiece, which llama2.c needs
  chat_tokens: true       # a trained one reserves ChatML's two tokens
  pattern: gpt2           # how a .tiktoken file splits text: either of those, or a regular expression

model:
  arch: lfm2              # lfm2 | speedrun3 | modern | gpt2 | llama | qwen2 | qwen3 | speedrun
                          # | speedrun2 | FILE.py:NAME | transformers (for other families in init)
  init: scratch           # the starting weights: scratch | hf:ORG/NAME | a model folder
  lora_rank: 0            # above 0, only adapters of this rank are trained; it needs init
  layers: 2               # transformer blocks
  heads: 2                # attention heads; aim for width / heads of 64 or 128
  kv_heads: auto          # fewer than heads is grouped-query attention; auto is heads
  width: 128              # of the residual stream
  mlp_width: auto         # auto is 4 times the width, or 8/3 times for lfm2 and llama
  head_size: auto         # auto is width / heads
  tied_head: auto         # true shares the embedding with the output; auto does only for gpt2
  context: 256            # tokens in a sequence
  rotary_base: auto       # auto is 100,000, or 10,000 for llama, qwen2 and qwen3
  copy_start: auto        # a new lfm2 starts able to copy from its context; auto does up to 8M tokens
  dropout: 0.0            # about 0.1 makes more epochs pay; it slows a run of one or two

train:
  tokens: 640K            # length of the run; past the data's end, it takes more epochs
                          # With 0, model.init is taken as it stands
  epochs: none            # passes over the data, in place of tokens
  max_epochs: 4           # shortens a run, and its schedule, that would take more; or none
  lineage: []             # the finished runs that this one goes on from; `lmkiln extend` writes it
  batch_tokens: 2048      # in one step, on any hardware; a multiple of model.context
  optimizer: muon         # muon (with AdamW for embeddings, head and norms) | adamw | FILE.py:NAME
  lr: auto                # peak rate of the blocks' matrices; auto is 0.018 for muon
  adam_lr: auto           # peak rate of all other weights; auto falls with model.width
  momentum: auto          # Muon's; auto is 0.9, or 0.95 from 65,536 tokens a step
  beta1: auto             # AdamW's; auto is 0.7 beside muon (0.8 from that size), or else 0.9
  beta2: auto             # AdamW's; auto is 0.99 beside muon below that size, or else 0.95
  weight_decay: auto      # auto is 0.01 for muon, 0.1 for adamw
  clip: 1.0               # largest gradient norm; 0 turns clipping off
  schedule: linear        # the decay's curve: linear | cosine
  warmup: auto            # share of the run; auto is 0 for muon, 0.05 or more for adamw
  decay: 0.8              # share of the run, at its end, over which the rates fall
  final_lr: 0.03          # where they end, as a share of the peak
  spikes: recheck         # if the loss leaps: recheck skips the step only if the weights are at fault
                          # | skip | ignore
  shift_windows: true     # each epoch cuts the text into sequences at other places
  val_every: auto         # steps between validations on a fixed subset; auto gives about 20
  keep: best              # the weights of the best validation | the last
  patience: none          # stop after this many validations with no improvement
  sampled_softmax: auto   # tokens that the head scores in the first 85% of the steps | none; auto is
                          # a quarter of a large vocabulary, where the head is much of the arithmetic
  teacher: none           # a model with the same tokenizer, to learn from: hf:ORG/NAME | a folder
  teacher_weight: 0.5     # its share of the loss; the text has the rest
  loss: cross_entropy     # or FILE.py:NAME, where NAME(logits, targets) gives each token's loss
  seed: 0                 # of the starting weights and the data order

chat:
  source: none            # conversations to tune the model on: none | hf:ORG/NAME | a path
                          # | demo | demo-sums
  columns: auto           # of a table, as [QUESTION, ANSWER]; auto knows the usual names
  subset: auto            # of a hub data set
  split: train            # likewise
  revision: main          # likewise
  limit: all              # conversations to take, from the source's start
  held_out: auto          # of those, for validation; auto is a tenth, at most 500
  epochs: 2               # passes over the rest
  batch_tokens: auto      # in one step; auto aims for 200 steps, with at most 65,536
  optimizer: auto         # muon | adamw; auto is muon for a model trained here without adapters
  lr: auto                # peak rate; auto depends on the optimizer, the model and adapters
  lora_rank: 0            # above 0, adapters of this rank are trained in place of the matrices
  keep: best              # the weights of the best validation | the last
  teacher: none           # as in train; it must know the chat's tokens too
  teacher_weight: 0.5     # likewise
  seed: 0                 # of the order, and of the adapters

dpo:
  source: none            # prompts, each with a chosen and a rejected reply: none | hf:ORG/NAME
                          # | a path | demo-sums
  subset: auto            # of a hub data set
  split: train            # likewise
  revision: main          # likewise
  limit: all              # pairs to take, from the source's start
  held_out: auto          # of those, for validation; auto is a tenth, at most 500
  epochs: 1               # passes over the rest
  beta: 0.1               # a higher one keeps the model nearer to its start
  pairs: auto             # in one step; auto aims for 200 steps, with 8 to 64
  lr: auto                # AdamW's peak rate; auto falls with model.width, and is higher for adapters
  lora_rank: 0            # above 0, adapters of this rank are trained in place of the matrices
  keep: best              # the weights of the best validation | the last
  seed: 0                 # of the order, and of the adapters

grpo:
  source: none            # prompts, with what the reward needs: none | hf:ORG/NAME | a path | demo-sums
  subset: auto            # of a hub data set
  split: train            # likewise
  revision: main          # likewise
  limit: all              # prompts to take, from the source's start
  held_out: auto          # of those, for validation; auto is a tenth, at most 500
  reward: exact           # 1 if the final answer is the record's `answer` | FILE.py:NAME, where
                          # NAME(reply, record) returns a number
  steps: 100              # each draws new replies, and makes one update
  prompts: 8              # in one step
  group: 8                # replies to each
  max_tokens: 256         # in a reply
  lr: auto                # AdamW's peak rate; auto falls with model.width, and is higher for adapters
  lora_rank: 0            # above 0, adapters of this rank are trained in place of the matrices
  keep: best              # the weights of the best validation | the last
  seed: 0                 # of the order, the replies and the adapters

eval:
  tasks: []               # hellaswag | lambada | arc_easy | piqa | core | NAME=FILE
  shots: 0                # solved examples before each item
  scoring: harness        # the conventions: lm-evaluation-harness's | core
  limit: all              # items of each task

sample:
  max_tokens: 100         # in each continuation
  temperature: 0.8        # 0 always takes the likeliest token
  top_k: 50               # draw among this many; 0 is all
  top_p: 1.0              # and among the fewest that make up this share
  seed: 0                 # of the draws
  questions: []           # for a tuned model; with none, it answers three that were held out
  prompts: auto           # a list, each continued once; auto takes two from the validation text

export:
  formats: [hf]           # hf | gguf (not modern) | mlx (lfm2 and modern) | llama2c (llama) | peft
                          # (adapters); the speedruns and your own model have only hf
  quantize: none          # f16 | q8_0 | q4_0; the last two are for gguf

custom: {}                # any keys, for your own model, optimizer, data source and stages

# Not the recipe: changing what follows never retrains. Each `auto` is measured; a value pins it.
hardware:
  device: auto            # cuda (also for ROCm) | mps | cpu
  processes: auto         # one for each GPU; on a CPU, they share the cores
  micro_batch: auto       # sequences in one forward pass
  precision: auto         # bf16 | fp16 | tf32 | fp32 | fp8 (for wide models; never taken by auto)
  attention: auto         # flash | cudnn | efficient | varlen | flex | flex-small | strips | math
  loss: auto              # triton | torch
  block: auto             # triton-mlp | triton | torch: norms, gates, rotation and activations
  matmul: auto            # onednn | default: the library for a CPU's fp32 matmuls
  compile: auto           # true | false
  graphs: auto            # true | false: a GPU replays each step as CUDA graphs
  recompute: auto         # true | false: activations are computed twice to save memory
  shard: auto             # true | false: the processes split the model between them, by FSDP2
  tensor_parallel: auto   # a number: that many processes split each layer
  pipeline_parallel: auto # a number: that many stages, each with some of the layers
  memory_gb: auto         # bound on one process's tensors
  tune_seconds: auto      # time for trials; auto is a tenth of the run, at most 600

checkpoint:
  every_seconds: 300      # also on a signal to stop, and at the end
  keep: 3                 # the newest ones, here and in shared storage
  final_state: true       # store the optimizer's state with the model, for `lmkiln extend`
  restarts: 3             # after a rank dies or hangs
  hang_seconds: 900       # without progress, compilation included, before a job counts as hung

logging:
  tensorboard: false      # live curves in .lmkiln/logs/tensorboard
  wandb: false            # live curves in Weights & Biases, set up by its WANDB_ variables
