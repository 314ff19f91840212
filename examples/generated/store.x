/* A store of named objects. */

typedef string name<255>;

struct object {
	name key;
	opaque data<1048576>;
};

union lookup switch (bool found) {
case TRUE:
	opaque data<1048576>;
case FALSE:
	void;
};

program STORE {
	version STORE_V1 {
		void PUT(object) = 1;
		lookup GET(name) = 2;
	} = 1;
} = 0x20000017;
