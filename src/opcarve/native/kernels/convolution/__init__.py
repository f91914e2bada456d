"""Convolutions, channels last.

`direct` takes any float convolution, and `winograd` and `depthwise` the shapes on which they are faster.
`convolution_int8` takes quantised convolutions, and `small_convolution` takes them on a microcontroller.
"""
