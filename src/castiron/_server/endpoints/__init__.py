"""Each endpoint's parameters, and its answer in OpenAI's form."""
