"""A Hugging Face model's files, config and tokenizer: what data, rollout and the trainer all start from."""
