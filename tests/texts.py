"""Small tokenizers of each family, and a tiny model for them."""

from functools import cache

import torch
import zoo
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import ByT5Tokenizer, PreTrainedTokenizerFast

SPECIAL = {"pad_token": "<pad>", "bos_token": "<bos>", "eos_token": "<eos>"}
BOS, EOS = 1, 2
VOCABULARY = 400  # of the model: as in real ones, more than the tokenizer's
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}"
    "{% if m.role == 'nobody' %}{{ raise_exception('no such role') }}{% endif %}{{ m.role }}: "
    "{{ m.content if m.content is string else m.content | map(attribute='text') | join }}"
    "{{ eos_token }}{% endfor %}{% if add_generation_prompt %}assistant: {% endif %}"
)


def numbered(words):
    return {word: id for id, word in enumerate([*SPECIAL.values(), *words])}


def wrapped(backend, **options):
    backend.post_processor = processors.TemplateProcessing(
        single="<bos> $A", special_tokens=[("<bos>", BOS)]
    )
    return PreTrainedTokenizerFast(tokenizer_object=backend, **SPECIAL, **options)


def byte_level(**options):
    """As GPT-2's and Llama 3's. One token ends a character and begins the next."""
    merges = [("Ġ", "a"), ("Ġ", "."), ('"', ":"), ("t", "r"), ("Ã", "©"), ("Ĳ", "ð")]
    words = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    backend = Tokenizer(models.BPE(numbered(words), merges))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return wrapped(backend, **{"chat_template": TEMPLATE} | options)


def byte_fallback():
    """As Llama 2's: a word's token begins with a space, and bytes spell what has no token."""
    letters = list("▁abcdefghijklmnopqrstuvwxyz.,'")
    merges = [("▁", letter) for letter in "abcg"]
    words = [*(f"<0x{byte:02X}>" for byte in range(256)), *letters, *map("".join, merges)]
    backend = Tokenizer(models.BPE(numbered(words), merges, byte_fallback=True))
    backend.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    return wrapped(backend)


def unigram(cleans_up=False):
    """As T5's."""
    words = ["<unk>", "▁", "▁a", "▁do", "▁n", "▁'", *"abcgnotsv.,'?!é", "ve"]
    backend = Tokenizer(models.Unigram([(word, -1.0) for word in numbered(words)], unk_id=3))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    return wrapped(backend, unk_token="<unk>", clean_up_tokenization_spaces=cleans_up)


def few_words():
    """It cannot encode a word that it lacks, and it puts a space between any two."""
    backend = Tokenizer(models.WordLevel(numbered(["a", "goat", ".", "'", "n't", "s", ","])))
    return wrapped(backend, clean_up_tokenization_spaces=True)


FAMILIES = {
    "byte-level": byte_level,
    "byte-level, asks for clean-up": lambda: byte_level(clean_up_tokenization_spaces=True),
    "byte fallback": byte_fallback,
    "unigram": unigram,
    "unigram, clean-up": lambda: unigram(cleans_up=True),
    "few words": few_words,
    "python": ByT5Tokenizer,
}


def new_text_model(kind="llama"):
    model = zoo.tiny_model(kind)
    model.resize_token_embeddings(VOCABULARY, mean_resizing=False)
    draw = torch.Generator().manual_seed(0)
    for layer, scale in ((model.get_input_embeddings(), 1), (model.get_output_embeddings(), 0.2)):
        layer.weight.data.copy_(torch.randn(layer.weight.shape, generator=draw) * scale)
    return model


text_model = cache(new_text_model)  # for tests that leave it as they found it


def save_chat_model(folder):
    model = new_text_model()
    model.generation_config.eos_token_id = EOS
    model.save_pretrained(folder)
    byte_level().save_pretrained(folder)
    return str(folder)


def saying(tokens):
    """The options of a request whose answer is these tokens."""
    left = iter(tokens)

    def force(ids, scores):
        return torch.full_like(scores, -torch.inf).index_fill(1, ids.new_tensor([next(left)]), 0)

    return {"logits_processor": [force], "max_new_tokens": len(tokens)}
