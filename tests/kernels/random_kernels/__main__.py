from .runs import main

raise SystemExit(main())
