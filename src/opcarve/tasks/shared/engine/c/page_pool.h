/* A pool of pages with reference counts. Sequences share a page until one of them must write to it.
 *
 * The pages lie in one block, which is an input of the entries. It doubles when it is full, and a page is touched only
 * once it is handed out, so the pool takes memory for the most pages that were ever in use together. */
#ifndef OC_PAGE_POOL_H
#define OC_PAGE_POOL_H

#include "pages.h"

enum { OC_NO_PAGE = -1, OC_MIN_PAGES = 2, OC_MAX_PAGES = 1 << 20 };

typedef struct {
    int32_t references;
    int32_t next_free;
} oc_page_record;

typedef struct {
    size_t page_bytes;
    char *allocation, *pages; /* `pages` is the first aligned address in the allocation. */
    oc_page_record *records;
    int32_t capacity;
    int32_t touched; /* The pages from here on have never been handed out. */
    int32_t used;
    int32_t first_free; /* This starts the list of free pages. It is valid while fewer are used than touched. */
} oc_page_pool;

OC_INLINE char *oc_page_address(const oc_page_pool *pool, int32_t page) {
    return pool->pages + (size_t)page * pool->page_bytes;
}

OC_FUNCTION bool oc_grow_pool(oc_page_pool *pool, int32_t capacity) {
    if (capacity > OC_MAX_PAGES || (size_t)capacity > SIZE_MAX / 2 / pool->page_bytes) return false;
    oc_page_record *records = realloc(pool->records, (size_t)capacity * sizeof *records);
    if (!records) return false;
    pool->records = records;
    const size_t old_padding = (uintptr_t)pool->pages - (uintptr_t)pool->allocation;
    char *allocation = realloc(pool->allocation, (size_t)capacity * pool->page_bytes + OC_ALIGNMENT);
    if (!allocation) return false;
    const size_t padding = -(uintptr_t)allocation % OC_ALIGNMENT;
    if (padding != old_padding)
        memmove(allocation + padding, allocation + old_padding, (size_t)pool->touched * pool->page_bytes);
    pool->allocation = allocation;
    pool->pages = allocation + padding;
    pool->capacity = capacity;
    return true;
}

/* Return a page with one reference and any contents, or OC_NO_PAGE if there is no memory for one. */
OC_FUNCTION int32_t oc_take_page(oc_page_pool *pool) {
    int32_t page = pool->first_free;
    if (pool->used < pool->touched) {
        pool->first_free = pool->records[page].next_free;
    } else {
        const bool has_room = pool->touched < pool->capacity ||
                              oc_grow_pool(pool, pool->capacity ? 2 * pool->capacity : OC_MIN_PAGES) ||
                              oc_grow_pool(pool, pool->capacity + OC_MIN_PAGES);
        if (!has_room) return OC_NO_PAGE;
        page = pool->touched++;
    }
    pool->records[page].references = 1;
    pool->used++;
    return page;
}

/* Return the same page, with one more reference. */
OC_FUNCTION int32_t oc_share_page(oc_page_pool *pool, int32_t page) {
    if (page != OC_NO_PAGE) pool->records[page].references++;
    return page;
}

/* Give up a reference, and leave OC_NO_PAGE in its place. */
OC_FUNCTION void oc_drop_page(oc_page_pool *pool, int32_t *place) {
    const int32_t page = *place;
    *place = OC_NO_PAGE;
    if (page == OC_NO_PAGE || --pool->records[page].references > 0) return;
    pool->records[page].next_free = pool->first_free;
    pool->first_free = page;
    pool->used--;
}

OC_INLINE bool oc_is_writable(const oc_page_pool *pool, int32_t page) {
    return page != OC_NO_PAGE && pool->records[page].references == 1;
}

/* Make `*place` a page that nothing else refers to, which is a copy if it was shared. */
OC_FUNCTION bool oc_make_writable(oc_page_pool *pool, int32_t *place) {
    if (oc_is_writable(pool, *place)) return true;
    const int32_t page = oc_take_page(pool);
    if (page == OC_NO_PAGE) return false;
    if (*place != OC_NO_PAGE) memcpy(oc_page_address(pool, page), oc_page_address(pool, *place), pool->page_bytes);
    oc_drop_page(pool, place);
    *place = page;
    return true;
}

/* Give the memory back. No page may be in use. */
OC_FUNCTION void oc_empty_pool(oc_page_pool *pool) {
    free(pool->allocation);
    free(pool->records);
    *pool = (oc_page_pool){.page_bytes = pool->page_bytes};
}

#endif
