"""Writing an extension where other programs read it: configs, folders, GGUF files and their options."""
