from keyvouch_broker.cli import main

main()
