"""Writes a tiny model of SmolLM2's architecture, with different random weights, to each folder."""

import sys

import tokenizers
import torch
import transformers

CHAT = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]

words = SPECIAL + sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
bytewise = tokenizers.Tokenizer(tokenizers.models.BPE({w: n for n, w in enumerate(words)}, []))
bytewise.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
bytewise.decoder = tokenizers.decoders.ByteLevel()
bytewise.add_special_tokens(SPECIAL)
tokenizer = transformers.PreTrainedTokenizerFast(
    tokenizer_object=bytewise, eos_token=SPECIAL[2], chat_template=CHAT
)
config = transformers.LlamaConfig(
    vocab_size=len(words),
    hidden_size=48,
    intermediate_size=64,
    num_hidden_layers=2,
    num_attention_heads=3,
    num_key_value_heads=1,
    tie_word_embeddings=True,
    initializer_range=0.5,  # so that rounding does not decide which token is likeliest
    eos_token_id=2,
)
for seed, folder in enumerate(sys.argv[1:]):
    torch.manual_seed(seed)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
