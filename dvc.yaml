metrics:  # besides those that stages declare
  - artifacts/chat/metrics.json
  - artifacts/dpo/metrics.json
  - artifacts/grpo/metrics.json

# A stage depends on its recipe file, which holds its settings and the hashes of its code.
# DVC records `params` after a stage ends, so it would file a run under an edit made meanwhile.
# `exec` makes the stage DVC's own child, so that it ends with DVC.
stages:
  recipe:
    desc: Validate params.yaml, and write each stage's recipe
    cmd: exec python -m stages.recipe
    always_changed: true
    params:
      - params.yaml:
    outs:
      - artifacts/recipe: {cache: false}  # a file for each module in stages/

  base:
    desc: Fetch the model that training starts from, and its teacher, if it has them
    cmd: exec python -m stages.base
    deps:
      - artifacts/recipe/base.json
    outs:
      - artifacts/base

  tasks:
    desc: Fetch the items of the evaluation tasks
    cmd: exec python -m stages.tasks
    deps:
      - artifacts/recipe/tasks.json
    outs:
      - artifacts/tasks.json

  conversations:
    desc: Read the conversations of chat.source, and hold some out
    cmd: exec python -m stages.conversations
    deps:
      - artifacts/recipe/conversations.json
    outs:
      - artifacts/conversations

  preferences:
    desc: Read the preferences of dpo.source, and hold some out
    cmd: exec python -m stages.preferences
    deps:
      - artifacts/recipe/preferences.json
    outs:
      - artifacts/preferences

  prompts:
    desc: Read the prompts of grpo.source, and hold some out
    cmd: exec python -m stages.prompts
    deps:
      - artifacts/recipe/prompts.json
    outs:
      - artifacts/prompts

  download:
    desc: Fetch the text, and split it into training and validation documents
    cmd: exec python -m stages.download
    deps:
      - artifacts/recipe/download.json
    outs:
      - artifacts/text

  clean:
    desc: Filter, decontaminate and deduplicate the text
    cmd: exec python -m stages.clean
    deps:
      - artifacts/recipe/clean.json
      - artifacts/text
    outs:
      - artifacts/cleaning  # edits to the text, in place of a second copy

  tokenizer:
    desc: Train a tokenizer, or fetch a published one
    cmd: exec python -m stages.tokenizer
    deps:
      - artifacts/recipe/tokenizer.json
      - artifacts/base
      - artifacts/text
      - artifacts/cleaning
    outs:
      - artifacts/tokenizer

  tokenize:
    desc: Encode the text into shards
    cmd: exec python -m stages.tokenize
    deps:
      - artifacts/recipe/tokenize.json
      - artifacts/text
      - artifacts/cleaning
      - artifacts/tokenizer
    outs:
      - artifacts/shards/train
      - artifacts/shards/val

  describe:
    desc: Describe the data as the model will see it
    cmd: exec python -m stages.describe
    deps:
      - artifacts/recipe/describe.json
      - artifacts/text
      - artifacts/cleaning
      - artifacts/tokenizer
      - artifacts/shards/train
      - artifacts/shards/val
    outs:
      - artifacts/description.json

  probe:
    desc: Describe and measure this machine
    cmd: exec python -m stages.probe
    always_changed: true
    outs:
      - artifacts/probe.json: {cache: false}

  tune:
    desc: Choose how this machine will compute the recipe
    cmd: exec python -m stages.tune
    deps:
      - artifacts/recipe/tune.json
      - artifacts/base
      - artifacts/probe.json
      - artifacts/tokenizer
    outs:
      - artifacts/plan.json
      - artifacts/workload.json  # the same on every machine, so train depends on this one

  train:
    desc: Train the model under torchrun
    cmd: exec python -m stages.train
    deps:
      - artifacts/recipe/train.json
      - artifacts/base
      - artifacts/tokenizer
      - artifacts/shards/train
      - artifacts/shards/val
      - artifacts/workload.json
    outs:
      - artifacts/model
      - artifacts/train/log.jsonl
      - artifacts/train/loss.csv
      - artifacts/train/plans.json
    metrics:
      - artifacts/train/metrics.json

  chat:
    desc: Tune the model on the conversations, if there are any
    cmd: exec python -m stages.chat
    deps:
      - artifacts/recipe/chat.json
      - artifacts/conversations
      - artifacts/base  # a model with adapters refers to the models before it
      - artifacts/model
    outs:
      - artifacts/chat

  dpo:
    desc: Tune the last model on the preferences, if there are any
    cmd: exec python -m stages.dpo
    deps:
      - artifacts/recipe/dpo.json
      - artifacts/preferences
      - artifacts/base
      - artifacts/model
      - artifacts/chat
    outs:
      - artifacts/dpo

  grpo:
    desc: Tune the last model on rewards for its replies to the prompts, if there are any
    cmd: exec python -m stages.grpo
    deps:
      - artifacts/recipe/grpo.json
      - artifacts/prompts
      - artifacts/base
      - artifacts/model
      - artifacts/chat
      - artifacts/dpo
    outs:
      - artifacts/grpo

  evaluate:
    desc: Score the model
    cmd: exec python -m stages.evaluate
    deps:
      - artifacts/recipe/evaluate.json
      - artifacts/tasks.json
      - artifacts/base
      - artifacts/model
      - artifacts/chat
      - artifacts/dpo
      - artifacts/grpo
      - artifacts/shards/val
    metrics:
      - artifacts/eval/metrics.json

  sample:
    desc: Continue the prompts
    cmd: exec python -m stages.sample
    deps:
      - artifacts/recipe/sample.json
      - artifacts/base
      - artifacts/model
      - artifacts/chat
      - artifacts/dpo
      - artifacts/grpo
    outs:
      - artifacts/samples.json

  export:
    desc: Write the model in other runtimes' formats
    cmd: exec python -m stages.export
    deps:
      - artifacts/recipe/export.json
      - artifacts/base
      - artifacts/model
      - artifacts/chat
      - artifacts/dpo
      - artifacts/grpo
    outs:
      - artifacts/export

  report:
    desc: Write the run's report as one HTML file
    cmd: exec python -m stages.report
    deps:
      - artifacts/recipe/report.json
      - artifacts/description.json
      - artifacts/base
      - artifacts/model
      - artifacts/chat
      - artifacts/dpo
      - artifacts/grpo
      - artifacts/train/log.jsonl
      - artifacts/train/plans.json
      - artifacts/train/metrics.json
      - artifacts/eval/metrics.json
      - artifacts/samples.json
    outs:
      - artifacts/report.html

  summary:
    desc: Copy the headline scores and the curve to files that go into git
    cmd: exec python -m stages.summary
    deps:
      - artifacts/train/loss.csv
      - artifacts/eval/metrics.json
    outs:
      - summary/loss.csv: {cache: false}
    metrics:
      - summary/metrics.json: {cache: false}

plots:
  - Loss: {x: step, y: {summary/loss.csv: [loss, val_loss]}, y_label: loss}
