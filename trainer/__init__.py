"""The built-in DeepSpeed ZeRO-2 trainer. It uses `trainonce` as any other script would."""
