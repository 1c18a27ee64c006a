from on_cpu import stand_in_for_cuda

stand_in_for_cuda()
