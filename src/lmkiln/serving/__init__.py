"""A model behind the OpenAI protocol."""
