"""The adapter for SGLang's offline engine. Nothing else in the package imports SGLang."""
