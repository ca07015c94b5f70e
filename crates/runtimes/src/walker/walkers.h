/* Every runtime's walker. */
#pragma once
#include "walk.h"

#include "../go/walk.h"
#include "../hotspot/walk.h"
#include "../python/walk.h"
#include "../v8/walk.h"

/* Each runtime has its number in its `Attach::Walk`. 0 marks a process whose descendants may be walked. */
INLINE void walk(u32 walker, u32 slot)
{
	if (walker == 1)
		python_walk(slot);
	if (walker == 2)
		go_walk(slot);
	if (walker == 3)
		hotspot_walk(slot);
	if (walker == 4)
		v8_walk(slot);
}
