from nautilus.cli import main

main()
