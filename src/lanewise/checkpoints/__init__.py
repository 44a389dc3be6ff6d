"""From a Hugging Face model to a compressed-tensors checkpoint: the work of `lanewise quantize`.

source.py      finds the model's files, and says which tensors are linear layers' weights
schemes.py     what each format stores for a weight, and how the configuration describes that
conversion.py  goes through the shards, and writes the new folder
"""
