"""Convolutions, channels last.

`direct` takes any float convolution, and `winograd` and `depthwise` the shapes on which they are faster.
`depthwise_block` joins a depthwise convolution with the convolutions around it, once a pass has found them.
`convolution_int8` takes quantised convolutions, and `small_convolution` takes them on a microcontroller.
"""
