"""Prints, as JSON, how onnxruntime-genai continues a text: python with_genai.py FOLDER PROMPT."""

import json
import sys

import onnxruntime_genai as genai

model = genai.Model(sys.argv[1])
tokenizer, settings = genai.Tokenizer(model), genai.GeneratorParams(model)
prompt = tokenizer.encode(sys.argv[2])
settings.set_search_options(max_length=len(prompt) + 16, do_sample=False)
generator = genai.Generator(model, settings)
generator.append_tokens(prompt)
while not generator.is_done():
    generator.generate_next_token()
print(json.dumps(tokenizer.decode(generator.get_sequence(0)[len(prompt) :])))
