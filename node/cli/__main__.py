from peerloom.node.cli import main

main()
