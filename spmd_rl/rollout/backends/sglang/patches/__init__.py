"""Every change that we make to SGLang. Each file says what it changes, why, and for which versions."""
