name: fakeverbs
description: Puts the rest of the job on a node of an emulated RDMA cluster, with no hardware, kernel module or root
inputs:
  fabric:
    description: A built-in topology, such as roce-pair or soft-roce, or a topology file
    default: ib-pair
  options:
    description: More options of `fakeverbs up`, such as --strict, separated by spaces
    default: ""
runs:
  using: node24
  main: packaging/action/step.js
  post: packaging/action/step.js
branding:
  icon: share-2
  color: green
