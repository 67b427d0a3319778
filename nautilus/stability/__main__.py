import sys

from nautilus.stability.once import main

main(sys.argv[1])
