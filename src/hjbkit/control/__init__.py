"""Sets of controls, and how to maximise over them."""
