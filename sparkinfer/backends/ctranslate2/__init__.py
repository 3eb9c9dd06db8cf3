"""Text generation on CTranslate2."""
