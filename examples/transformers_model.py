"""A model inside the process. `from_pretrained` is a model load, and `generate` is a model call.

python examples/transformers_model.py [MODEL]
"""

import functools
import sys

from transformers import AutoModelForCausalLM, AutoTokenizer

import meshtrace

NAME = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
meshtrace.init(service_name="advisor")


@functools.cache
def load():
    return AutoTokenizer.from_pretrained(NAME), AutoModelForCausalLM.from_pretrained(NAME).float()


@meshtrace.request
def answer(question: str) -> str:
    with meshtrace.model_load():
        tokenizer, model = load()
    with meshtrace.prompt_prep():
        messages = [{"role": "user", "content": question}]
        inputs = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_dict=True, return_tensors="pt"
        )
    output = model.generate(**inputs, max_new_tokens=32)
    return tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)


print(answer("What is compound interest?"))
print(answer("What is inflation?"))
