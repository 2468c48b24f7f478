"""One expert for each generator family, on stored features."""
