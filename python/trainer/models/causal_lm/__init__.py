"""Any causal language model of transformers, on packed documents and with a fused head."""
