"""The built-in demo: a tiny URSA teacher for handwritten digits, distilled as a real one is."""
