"""The intermediate representation: what a model computes, as buffers and the steps that fill them."""
