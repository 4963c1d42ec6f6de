# yaml-language-server: $schema=schema.json

# A mid-training mix for SmolLM2: conversations, worked problems, web text and code, with a loss mask.
# Remove each `limit` for a full run.
output: out/chat_mix
sources:
  - name: chat
    dataset: HuggingFaceTB/smol-smoltalk
    chat: {field: messages, loss: assistant}
    weight: 0.4
    limit: 2000
  - name: problems
    dataset: openai/gsm8k
    subset: main
    prompt: "Question: {question}\nAnswer:"
    completion: " {answer}"
    weight: 0.1
    limit: 2000
  - name: web
    dataset: HuggingFaceFW/fineweb
    subset: sample-10BT
    weight: 0.3
    limit: 2000
  - name: code
    dataset: codeparrot/codeparrot-clean
    data_files: ["*.json.gz"]
    text_field: content
    curate: [secrets]
    fim: {rate: 0.5}
    weight: 0.2
    limit: 2000
on_bad_record: skip
dedup: exact
tokenizer:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
  add_tokens: [<fim_prefix>, <fim_middle>, <fim_suffix>]
shuffle: true
pack:
  strategy: best_fit  # Keeps each conversation that fits a row in one piece.
  seq_len: 8192
