from metaphor.cli import main

main()
