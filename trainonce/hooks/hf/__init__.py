"""The hook for scripts that use Hugging Face's Trainer. It finds torch and transformers where they left them."""
