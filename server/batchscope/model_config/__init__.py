"""Model configurations without weights. Weight loading, KV cache sizing and step costs are all
derived from them. This package does not import torch."""
