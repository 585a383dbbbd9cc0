"""SGLang's own dialect: `/generate` and the control routes."""
