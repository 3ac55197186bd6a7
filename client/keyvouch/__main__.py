from keyvouch.cli import main

main()
