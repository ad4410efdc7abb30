"""Real embeddings for the clustering benchmarks: the token tables of pretrained models."""

from huggingface_hub import hf_hub_download
from safetensors import safe_open

TABLES = {  # The tensor's name, and the number of clusters.
    "sentence-transformers/all-MiniLM-L6-v2": ("embeddings.word_embeddings.weight", 256),
    "distilbert/distilgpt2": ("transformer.wte.weight", 300),
    "google-t5/t5-small": ("shared.weight", 100),
}


def load_embeddings(model_name):
    """Return the table, (tokens, features), from the Hugging Face Hub or its local cache."""
    with safe_open(hf_hub_download(model_name, "model.safetensors"), "numpy") as tensors:
        return tensors.get_tensor(TABLES[model_name][0]).astype("float32")
